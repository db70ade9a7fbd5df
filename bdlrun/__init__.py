"""How close does an affordable method get to a network's true posterior, and at what cost?"""

__version__ = "0.1.0"
