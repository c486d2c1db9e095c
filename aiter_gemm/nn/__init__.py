"""The import path that pickles of patched models name."""
