"""The trainer loop, its callbacks, and the assembly of a fit from its parts."""
