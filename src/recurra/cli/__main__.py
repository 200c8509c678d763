from recurra.cli import app

app(prog_name="recurra")
