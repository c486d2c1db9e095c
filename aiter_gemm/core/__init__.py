"""The vocabulary that every layer shares. Imports no other part of the package."""
