"""Without this file, any installed package named `tools` would be imported in its place."""
