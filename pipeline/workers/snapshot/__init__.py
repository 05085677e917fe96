"""The copy of the user's objects, module variables and settings that workers load."""
