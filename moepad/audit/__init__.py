"""Is this install protected, and may a fix go?"""
