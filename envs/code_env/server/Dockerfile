FROM python:3.11-slim-bookworm
WORKDIR /app
COPY requirements.txt .
# OpenEnv imports gradio if it is there, for a web page that is off. That more than doubles the start-up.
RUN pip install --no-cache-dir --root-user-action=ignore -r requirements.txt \
    && pip uninstall --yes --root-user-action=ignore gradio pandas
RUN useradd --create-home player
COPY server server
USER player
ENV PYTHONUNBUFFERED=1
EXPOSE 8000
CMD ["python", "-m", "uvicorn", "server.app:app", "--host", "0.0.0.0", "--port", "8000"]
