from tidegate.cli.main import script

script()
