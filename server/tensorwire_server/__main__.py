from tensorwire_server.cli import main

main()
