"""Which images are copies of each other or share a patient."""
