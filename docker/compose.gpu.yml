# docker compose -f docker-compose.yml -f docker/compose.gpu.yml up
services:
  emeritus:
    image: emeritus:cuda
    build:
      target: cuda
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: all
              capabilities: [gpu]
