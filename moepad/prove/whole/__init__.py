"""The proof of a whole model: a small seeded checkpoint of it, at TP1 and in the asked layout."""
