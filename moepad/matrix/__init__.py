"""The test matrix: its cases, their verdicts, and the stand-ins for chips that are not here."""
