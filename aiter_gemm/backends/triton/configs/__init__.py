"""The kernels' defaults and tuning candidates. Each kernel declines the calls and cards that it does not suit."""
