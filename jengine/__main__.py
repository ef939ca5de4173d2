from jengine.cli.main import main

raise SystemExit(main())
