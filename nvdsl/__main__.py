"""`python -m nvdsl`."""

import sys

from nvdsl.cli.main import main

sys.exit(main())
