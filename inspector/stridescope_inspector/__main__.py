from stridescope_inspector.cli.main import main

raise SystemExit(main())
