# Laid over an engine's file, this puts the devengine in the engine's place. All else stays.

services:
  engine:
    entrypoint: [/opt/muster/bin/python, /stand_in.py, "${STAND_IN}"]
    deploy: !reset null
    ulimits: !reset null # A machine that is itself a container may not raise them.
    volumes:
      - ../../tests/compose/stand_in.py:/stand_in.py:ro
