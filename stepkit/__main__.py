import sys

from stepkit.cli.main import main

sys.exit(main())
