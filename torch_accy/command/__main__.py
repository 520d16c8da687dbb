from torch_accy.command import main

raise SystemExit(main())
