from hexport.cli import main

raise SystemExit(main())
