"""The released name of `fix_log`."""

import sys

from moepad.shared import fix_log

sys.modules[__name__] = fix_log
