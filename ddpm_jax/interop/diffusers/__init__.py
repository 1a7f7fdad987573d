"""Import from and export to diffusers."""
