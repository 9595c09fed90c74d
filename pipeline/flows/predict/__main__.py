from pipeline.cli import main

main("predict")
