from warmroute.cluster.cli import main

main(prog_name="warmroute")
