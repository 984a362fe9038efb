from fedloom.cli import app

app(prog_name="fedloom")
