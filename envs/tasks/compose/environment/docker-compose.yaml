services:
  main:
    command: ["sh", "-c", "sleep 2 && echo $$$$ >$$SPOOL/ticket && exec sleep infinity"]
    environment:
      SPOOL: ${SPOOL:-/var/spool}
    healthcheck:
      test: test -s $$SPOOL/ticket
      interval: 1s
      retries: 60
