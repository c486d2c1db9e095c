"""aiter's products, with its names and arguments. `paths` puts them in the modules that its users import."""
