"""The accelerators: their published figures, and how arrays are laid out on them."""
