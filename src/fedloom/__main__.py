from fedloom.cli import app


def main() -> None:
    # On Windows, Typer would turn a pattern such as "sites/*.csv" into many arguments, even in quotes.
    app(prog_name="fedloom", windows_expand_args=False)


if __name__ == "__main__":
    main()
