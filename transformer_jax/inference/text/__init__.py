"""From a user's text to what a model can translate, and back: split, protect, translate, check, restore and join."""
