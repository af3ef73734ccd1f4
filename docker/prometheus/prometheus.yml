global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: emeritus
    # With an API key, add: authorization: {credentials_file: FILE}
    static_configs:
      - targets: ["emeritus:8000"]
