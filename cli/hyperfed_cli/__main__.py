from hyperfed_cli.main import main

main()
