"""Replacements for what needs a vendor's chip. Hardware lanes import none of this."""
