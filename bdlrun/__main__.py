import sys

from bdlrun.cli.main import main

sys.exit(main())
