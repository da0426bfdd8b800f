"""The cases, the lanes, the unpadded reference and the stand-ins."""
