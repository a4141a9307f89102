from turnkeep.cli import main

raise SystemExit(main())
