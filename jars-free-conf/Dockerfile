# Adds spark-itask to a Spark image that has Python. From the project's root:
#   scripts/release PYTHON        (the image's version of Python)
#   docker build -f jars-free-conf/Dockerfile --build-arg SPARK_IMAGE=IMAGE -t NAME dist
ARG SPARK_IMAGE
FROM ${SPARK_IMAGE}

USER root
COPY *.whl /tmp/wheels/
# The first command takes the wheel that fits this Python, and the second its dependencies.
RUN python3 -m pip install --no-index --no-deps --find-links /tmp/wheels spark-itask \
    && python3 -m pip install --no-cache-dir spark-itask \
    && rm -r /tmp/wheels

# The user of Spark's own images.
ARG SPARK_UID=185
USER ${SPARK_UID}
