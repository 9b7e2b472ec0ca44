# The tiny guest. It has no shell, no libc and none of the usual mount points.
FROM scratch
COPY probe /bin/probe
COPY etc/ /etc/
COPY --chown=1234:2345 etc/hosts /work/owned
ENV PATH=/bin GREETING="hello world" REPLACED=image
WORKDIR /work
USER player
VOLUME /data
STOPSIGNAL SIGUSR1
EXPOSE 8000
ENTRYPOINT ["probe"]
CMD ["serve"]
