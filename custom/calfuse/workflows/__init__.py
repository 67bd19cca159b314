"""The commands. Each wires the other packages together, and the configs call them."""
