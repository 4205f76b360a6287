global:
  scrape_interval: 10s
  evaluation_interval: 10s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: acclimate
    # Without the key, the series that name a stream are left out.
    authorization:
      credentials_file: /run/secrets/api_key
    static_configs:
      - targets: [acclimate:8000]
