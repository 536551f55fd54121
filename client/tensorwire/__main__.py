from tensorwire.cli import main

main()
