import sys

from moepad.cli.main import main

sys.exit(main())
