from m40clean.cli import main

main()
