global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  # One target for each daemon's --metrics-listen. The alerts and the dashboard rely on this job name.
  - job_name: rangefetch
    static_configs:
      - targets: ["rangefetch:7462"]
