FROM python:3.11-slim
RUN python -m venv /venv && /venv/bin/pip install --no-cache-dir pg8000==1.31.8
WORKDIR /app
COPY shop.py ./
COPY migrations migrations
USER 10001
ENTRYPOINT ["/venv/bin/python", "-u", "shop.py"]
CMD ["serve"]
