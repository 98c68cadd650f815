from jetfarm.cli.main import main

main()
