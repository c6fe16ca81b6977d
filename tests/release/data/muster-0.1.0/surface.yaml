# What muster-0.1.0 (commit 0ae26c8) offered, and so what every later release offers.
# Written by `python -m tests.release.pin`. Never remove or change an entry.
compose services:
- 'compose.yaml: service balancer'
- 'compose.yaml: service context'
- 'compose.yaml: service etcd-1'
- 'compose.yaml: service etcd-2'
- 'compose.yaml: service etcd-3'
- 'compose.yaml: service generation'
- 'compose.yaml: service grafana'
- 'compose.yaml: service grafana in profile observability'
- 'compose.yaml: service monitor'
- 'compose.yaml: service prometheus'
- 'compose.yaml: service prometheus in profile observability'
- 'compose.yaml: service proxy'
- 'compose.yaml: volume etcd-1'
- 'compose.yaml: volume etcd-2'
- 'compose.yaml: volume etcd-3'
- 'compose.yaml: volume prometheus'
- 'compose.yaml: volume secret'
- 'control-node.yaml: service balancer'
- 'control-node.yaml: service etcd'
- 'control-node.yaml: service monitor'
- 'control-node.yaml: service proxy-1'
- 'control-node.yaml: service proxy-2'
- 'control-node.yaml: volume etcd'
- 'node.yaml: service agent'
- 'node.yaml: service gpu-engine'
- 'node.yaml: service monitor'
- 'node.yaml: service proxy'
- 'observability/services.yaml: service grafana'
- 'observability/services.yaml: service prometheus'
- 'services.yaml: service balancer'
- 'services.yaml: service builder'
- 'services.yaml: service etcd'
- 'services.yaml: service muster'
- 'worker-lightllm.yaml: service agent'
- 'worker-lightllm.yaml: service engine'
- 'worker-node.yaml: service agent'
- 'worker-node.yaml: service engine'
- 'worker-sglang.yaml: service agent'
- 'worker-sglang.yaml: service engine'
- 'worker-trtllm.yaml: service agent'
- 'worker-trtllm.yaml: service engine'
- 'worker-vllm.yaml: service agent'
- 'worker-vllm.yaml: service engine'
compose variables:
- AGENT_PORT
- API_BIND
- DASHBOARD_PORTS
- ENGINE
- ENGINE_IMAGE
- ENGINE_PORT
- ETCD_IMAGE
- ETCD_MEMBERS
- GRAFANA_IMAGE
- GRAFANA_PORT
- HAPROXY_IMAGE
- HF_TOKEN
- KV_ROLE
- MODEL
- MODELS
- MODEL_DIR
- MUSTER_API_KEY
- MUSTER_CLUSTER_SECRET
- MUSTER_CLUSTER_SECRET_FILE
- MUSTER_ETCD
- MUSTER_IMAGE
- NODE_ADDRESS
- PROMETHEUS_IMAGE
- PROMETHEUS_PORT
- PYTHON_IMAGE
- ROLE
- TP
config keys:
- '-c with disagg_cluster: disagg_cluster.ca_cert'
- '-c with disagg_cluster: disagg_cluster.cert_cert'
- '-c with disagg_cluster: disagg_cluster.cert_key'
- '-c with disagg_cluster: disagg_cluster.cluster_name'
- '-c with disagg_cluster: disagg_cluster.cluster_uri'
- '-c with disagg_cluster: disagg_cluster.minimal_instances.context_servers'
- '-c with disagg_cluster: disagg_cluster.minimal_instances.generation_servers'
- '-c with disagg_cluster: disagg_cluster.password'
- '-c with disagg_cluster: disagg_cluster.user'
- '-c: allow_request_chat_template'
- '-c: conditional_disagg_config.max_local_prefill_length'
- '-c: context_servers'
- '-c: context_servers.kv_cache_config.tokens_per_block'
- '-c: context_servers.max_batch_size'
- '-c: context_servers.num_instances'
- '-c: context_servers.router.load_cap'
- '-c: context_servers.router.load_weight'
- '-c: context_servers.router.max_batch_size'
- '-c: context_servers.router.model_path'
- '-c: context_servers.router.tokenizer_dir'
- '-c: context_servers.router.tokens_per_block'
- '-c: context_servers.router.track_routed_blocks'
- '-c: context_servers.router.type'
- '-c: context_servers.router.use_tokens'
- '-c: context_servers.urls'
- '-c: disagg_cluster'
- '-c: generation_servers'
- '-c: generation_servers.kv_cache_config.tokens_per_block'
- '-c: generation_servers.max_batch_size'
- '-c: generation_servers.num_instances'
- '-c: generation_servers.router.load_cap'
- '-c: generation_servers.router.load_weight'
- '-c: generation_servers.router.max_batch_size'
- '-c: generation_servers.router.model_path'
- '-c: generation_servers.router.tokenizer_dir'
- '-c: generation_servers.router.tokens_per_block'
- '-c: generation_servers.router.track_routed_blocks'
- '-c: generation_servers.router.type'
- '-c: generation_servers.router.use_tokens'
- '-c: generation_servers.urls'
- '-c: hostname'
- '-c: internal_request_auth_key'
- '-c: kv_cache_config.tokens_per_block'
- '-c: max_batch_size'
- '-c: max_retries'
- '-c: num_instances'
- '-c: num_workers'
- '-c: otlp_config.otlp_traces_endpoint'
- '-c: perf_metrics_max_requests'
- '-c: port'
- '-c: router.load_cap'
- '-c: router.load_weight'
- '-c: router.max_batch_size'
- '-c: router.model_path'
- '-c: router.tokenizer_dir'
- '-c: router.tokens_per_block'
- '-c: router.track_routed_blocks'
- '-c: router.type'
- '-c: router.use_tokens'
- '-c: schedule_style'
- '-m: ca_cert'
- '-m: cert_cert'
- '-m: cert_key'
- '-m: health_check_timeout'
- '-m: hostname'
- '-m: password'
- '-m: port'
- '-m: record_auth_key'
- '-m: server_type'
- '-m: user'
flag variables:
- agent MUSTER_ADVERTISE_HOST for --advertise-host
- agent MUSTER_ADVERTISE_URL for --advertise-url
- agent MUSTER_BOOTSTRAP_PORT for --bootstrap-port
- agent MUSTER_BRIDGE_HTTP_PORT for --bridge-http-port
- agent MUSTER_BRIDGE_PORT for --bridge-port
- agent MUSTER_BRIDGE_PROTOCOL for --bridge-protocol
- agent MUSTER_BRIDGE_TIMEOUT for --bridge-timeout
- agent MUSTER_CACHE_TOKENS for --cache-tokens
- agent MUSTER_CLUSTER_SECRET for --cluster-secret
- agent MUSTER_DP_RANKS for --dp-ranks
- agent MUSTER_DRAIN_TIMEOUT for --drain-timeout
- agent MUSTER_ENGINE for --engine
- agent MUSTER_ETCD for --etcd
- agent MUSTER_ETCD_CA_CERT for --etcd-ca-cert
- agent MUSTER_ETCD_CERT for --etcd-cert
- agent MUSTER_ETCD_KEY for --etcd-key
- agent MUSTER_ETCD_PASSWORD for --etcd-password
- agent MUSTER_ETCD_USER for --etcd-user
- agent MUSTER_HOST for --host
- agent MUSTER_KV_EVENTS for --kv-events
- agent MUSTER_KV_EVENTS_ENDPOINT for --kv-events-endpoint
- agent MUSTER_KV_REPLAY_ENDPOINT for --kv-replay-endpoint
- agent MUSTER_LABEL for --label
- agent MUSTER_LOG_FORMAT for --log-format
- agent MUSTER_LOG_LEVEL for --log-level
- agent MUSTER_LOG_LEVEL for --log_level
- agent MUSTER_LOG_LEVEL for -l
- agent MUSTER_MAX_MODEL_LEN for --max-model-len
- agent MUSTER_MODEL for --model
- agent MUSTER_PAIRING for --pairing
- agent MUSTER_PORT for --port
- agent MUSTER_ROLE for --role
- agent MUSTER_STORE for --store
- agent MUSTER_TOKENIZER for --tokenizer
- agent MUSTER_URL for --url
- agent MUSTER_WORKER_API_KEY for --worker-api-key
- devengine MUSTER_API_KEY for --api-key
- devengine MUSTER_BLOCK_SIZE for --block-size
- devengine MUSTER_BOOTSTRAP_PORT for --bootstrap-port
- devengine MUSTER_CACHE_BLOCKS for --cache-blocks
- devengine MUSTER_CLOCK_SKEW for --clock-skew
- devengine MUSTER_DECODE_SECONDS_PER_TOKEN for --decode-seconds-per-token
- devengine MUSTER_DP_SIZE for --dp-size
- devengine MUSTER_ENGINE for --engine
- devengine MUSTER_HOST for --host
- devengine MUSTER_INTERNAL_REQUEST_AUTH_KEY for --internal-request-auth-key
- devengine MUSTER_KV_EVENTS for --kv-events
- devengine MUSTER_KV_EVENTS_ENDPOINT for --kv-events-endpoint
- devengine MUSTER_KV_EVENTS_TOPIC for --kv-events-topic
- devengine MUSTER_KV_EVENT_BUFFER for --kv-event-buffer
- devengine MUSTER_KV_REPLAY_PORT for --kv-replay-port
- devengine MUSTER_LOG_FORMAT for --log-format
- devengine MUSTER_LOG_LEVEL for --log-level
- devengine MUSTER_LOG_LEVEL for --log_level
- devengine MUSTER_LOG_LEVEL for -l
- devengine MUSTER_MAX_MODEL_LEN for --max-model-len
- devengine MUSTER_MODEL for --model
- devengine MUSTER_PD_MASTER_PORT for --pd-master-port
- devengine MUSTER_PORT for --port
- devengine MUSTER_PREFILL_TOKENS_PER_SECOND for --prefill-tokens-per-second
- devengine MUSTER_RELEASE for --release
- devengine MUSTER_ROLE for --role
- devengine MUSTER_SERVED_MODEL_NAME for --served-model-name
- devengine MUSTER_SIMULATED for --simulated
- devengine MUSTER_TRANSFER_TIMEOUT for --transfer-timeout
- devengine MUSTER_WORKERS for --workers
- drain MUSTER_CLUSTER_NAME for --cluster-name
- drain MUSTER_CLUSTER_SECRET for --cluster-secret
- drain MUSTER_ETCD for --etcd
- drain MUSTER_ETCD_CA_CERT for --etcd-ca-cert
- drain MUSTER_ETCD_CERT for --etcd-cert
- drain MUSTER_ETCD_KEY for --etcd-key
- drain MUSTER_ETCD_PASSWORD for --etcd-password
- drain MUSTER_ETCD_USER for --etcd-user
- drain MUSTER_LOG_FORMAT for --log-format
- drain MUSTER_LOG_LEVEL for --log-level
- drain MUSTER_LOG_LEVEL for --log_level
- drain MUSTER_LOG_LEVEL for -l
- drain MUSTER_STORE for --store
- drain MUSTER_TIMEOUT for --timeout
- monitor MUSTER_ADVERTISE_HOST for --advertise-host
- monitor MUSTER_CLUSTER_NAME for --cluster-name
- monitor MUSTER_CLUSTER_SECRET for --cluster-secret
- monitor MUSTER_ETCD for --etcd
- monitor MUSTER_ETCD_CA_CERT for --etcd-ca-cert
- monitor MUSTER_ETCD_CERT for --etcd-cert
- monitor MUSTER_ETCD_KEY for --etcd-key
- monitor MUSTER_ETCD_PASSWORD for --etcd-password
- monitor MUSTER_ETCD_USER for --etcd-user
- monitor MUSTER_HOST for --host
- monitor MUSTER_LEASE_TTL for --lease-ttl
- monitor MUSTER_LOG_FORMAT for --log-format
- monitor MUSTER_LOG_LEVEL for --log-level
- monitor MUSTER_LOG_LEVEL for --log_level
- monitor MUSTER_LOG_LEVEL for -l
- monitor MUSTER_PORT for --port
- monitor MUSTER_PROBE_INTERVAL for --probe-interval
- monitor MUSTER_PROBE_TIMEOUT for --probe-timeout
- monitor MUSTER_STORE for --store
- monitor MUSTER_WORKER_API_KEY for --worker-api-key
- proxy MUSTER_ADMIN_HOST for --admin-host
- proxy MUSTER_ADMIN_PORT for --admin-port
- proxy MUSTER_ADVERTISE_HOST for --advertise-host
- proxy MUSTER_ALLOW_REMOTE_WORKERS for --allow-remote-workers
- proxy MUSTER_ALLOW_REQUEST_CHAT_TEMPLATE for --allow-request-chat-template
- proxy MUSTER_API_KEY for --api-key
- proxy MUSTER_BALANCE_ABS_THRESHOLD for --balance-abs-threshold
- proxy MUSTER_BALANCE_REL_THRESHOLD for --balance-rel-threshold
- proxy MUSTER_CACHE_THRESHOLD for --cache-threshold
- proxy MUSTER_CLIENT_TIMEOUT for --client-timeout
- proxy MUSTER_CLUSTER_NAME for --cluster-name
- proxy MUSTER_CLUSTER_SECRET for --cluster-secret
- proxy MUSTER_CONFIG for --config
- proxy MUSTER_CONFIG for --config_file
- proxy MUSTER_CONFIG for -c
- proxy MUSTER_CONNECT_TIMEOUT for --connect-timeout
- proxy MUSTER_CONTEXT_ROUTER for --context-router
- proxy MUSTER_DECODE for --decode
- proxy MUSTER_ENGINE for --engine
- proxy MUSTER_ETCD for --etcd
- proxy MUSTER_ETCD_CA_CERT for --etcd-ca-cert
- proxy MUSTER_ETCD_CERT for --etcd-cert
- proxy MUSTER_ETCD_KEY for --etcd-key
- proxy MUSTER_ETCD_PASSWORD for --etcd-password
- proxy MUSTER_ETCD_USER for --etcd-user
- proxy MUSTER_FIRST_TOKEN_TIMEOUT for --first-token-timeout
- proxy MUSTER_FIRST_TOKEN_TIMEOUT for --request_timeout
- proxy MUSTER_FIRST_TOKEN_TIMEOUT for -r
- proxy MUSTER_GENERATION_ROUTER for --generation-router
- proxy MUSTER_HOST for --host
- proxy MUSTER_INTERNAL_REQUEST_AUTH_KEY for --internal-request-auth-key
- proxy MUSTER_LIGHTLLM_API for --lightllm-api
- proxy MUSTER_LOAD_CAP for --load-cap
- proxy MUSTER_LOAD_WEIGHT for --load-weight
- proxy MUSTER_LOG_FORMAT for --log-format
- proxy MUSTER_LOG_LEVEL for --log-level
- proxy MUSTER_LOG_LEVEL for --log_level
- proxy MUSTER_LOG_LEVEL for -l
- proxy MUSTER_MAX_BATCH_SIZE for --max-batch-size
- proxy MUSTER_MAX_BODY_BYTES for --max-body-bytes
- proxy MUSTER_MAX_BUFFERED_BYTES for --max-buffered-bytes
- proxy MUSTER_MAX_LOCAL_PREFILL_LENGTH for --max-local-prefill-length
- proxy MUSTER_MAX_QUEUE for --max-queue
- proxy MUSTER_MAX_REQUESTS for --max-requests
- proxy MUSTER_MAX_RETRIES for --max-retries
- proxy MUSTER_METADATA_SERVER_CONFIG_FILE for --metadata-server-config-file
- proxy MUSTER_METADATA_SERVER_CONFIG_FILE for --metadata_server_config_file
- proxy MUSTER_METADATA_SERVER_CONFIG_FILE for -m
- proxy MUSTER_MONITOR for --monitor
- proxy MUSTER_OTLP_ENDPOINT for --otlp-endpoint
- proxy MUSTER_PERF_METRICS_MAX_REQUESTS for --perf-metrics-max-requests
- proxy MUSTER_PORT for --port
- proxy MUSTER_PREFILL for --prefill
- proxy MUSTER_PROBE_INTERVAL for --probe-interval
- proxy MUSTER_PROBE_TIMEOUT for --probe-timeout
- proxy MUSTER_PROCESSES for --processes
- proxy MUSTER_RECORD_AUTH_KEY for --record-auth-key
- proxy MUSTER_REPORT_ADDR for --report-addr
- proxy MUSTER_REPORT_ADDR for --report_addr
- proxy MUSTER_RESUME_STREAMS for --resume-streams
- proxy MUSTER_REUSE_PORT for --reuse-port
- proxy MUSTER_ROUTER for --router
- proxy MUSTER_SCHEDULE_STYLE for --schedule-style
- proxy MUSTER_SCHEDULE_STYLE for --schedule_style
- proxy MUSTER_SCHEDULE_STYLE for -s
- proxy MUSTER_SERVER_START_TIMEOUT for --server-start-timeout
- proxy MUSTER_SERVER_START_TIMEOUT for --server_start_timeout
- proxy MUSTER_SERVER_START_TIMEOUT for -t
- proxy MUSTER_SERVE_CLUSTER_STORAGE for --serve-cluster-storage
- proxy MUSTER_SHARED_LOAD for --shared-load
- proxy MUSTER_SHUTDOWN_DELAY for --shutdown-delay
- proxy MUSTER_SHUTDOWN_TIMEOUT for --shutdown-timeout
- proxy MUSTER_SILENCE_TIMEOUT for --silence-timeout
- proxy MUSTER_STORE for --store
- proxy MUSTER_TLS_CERT for --tls-cert
- proxy MUSTER_TLS_KEY for --tls-key
- proxy MUSTER_TOKENIZER for --tokenizer
- proxy MUSTER_TOKENS_PER_BLOCK for --tokens-per-block
- proxy MUSTER_TRACK_ROUTED_BLOCKS for --track-routed-blocks
- proxy MUSTER_USE_TOKENS for --use-tokens
- proxy MUSTER_WAIT_FOR_WORKER for --wait-for-worker
- proxy MUSTER_WORKER_API_KEY for --worker-api-key
- proxy MUSTER_WORKER_URLS for --worker-urls
- status MUSTER_CLUSTER_NAME for --cluster-name
- status MUSTER_CLUSTER_SECRET for --cluster-secret
- status MUSTER_ETCD for --etcd
- status MUSTER_ETCD_CA_CERT for --etcd-ca-cert
- status MUSTER_ETCD_CERT for --etcd-cert
- status MUSTER_ETCD_KEY for --etcd-key
- status MUSTER_ETCD_PASSWORD for --etcd-password
- status MUSTER_ETCD_USER for --etcd-user
- status MUSTER_JSON for --json
- status MUSTER_LOG_FORMAT for --log-format
- status MUSTER_LOG_LEVEL for --log-level
- status MUSTER_LOG_LEVEL for --log_level
- status MUSTER_LOG_LEVEL for -l
- status MUSTER_STORE for --store
- status MUSTER_WATCH for --watch
- store MUSTER_ALLOW_REMOTE_WORKERS for --allow-remote-workers
- store MUSTER_CLUSTER_SECRET for --cluster-secret
- store MUSTER_HOST for --host
- store MUSTER_LOG_FORMAT for --log-format
- store MUSTER_LOG_LEVEL for --log-level
- store MUSTER_LOG_LEVEL for --log_level
- store MUSTER_LOG_LEVEL for -l
- store MUSTER_PORT for --port
- undrain MUSTER_CLUSTER_NAME for --cluster-name
- undrain MUSTER_CLUSTER_SECRET for --cluster-secret
- undrain MUSTER_ETCD for --etcd
- undrain MUSTER_ETCD_CA_CERT for --etcd-ca-cert
- undrain MUSTER_ETCD_CERT for --etcd-cert
- undrain MUSTER_ETCD_KEY for --etcd-key
- undrain MUSTER_ETCD_PASSWORD for --etcd-password
- undrain MUSTER_ETCD_USER for --etcd-user
- undrain MUSTER_LOG_FORMAT for --log-format
- undrain MUSTER_LOG_LEVEL for --log-level
- undrain MUSTER_LOG_LEVEL for --log_level
- undrain MUSTER_LOG_LEVEL for -l
- undrain MUSTER_STORE for --store
- up MUSTER_CONTEXT for --context
- up MUSTER_ENGINE for --engine
- up MUSTER_GENERATION for --generation
- up MUSTER_MODEL for --model
- up MUSTER_PORT for --port
- up MUSTER_PROXIES for --proxies
- up MUSTER_SIMULATED for --simulated
flags:
- agent --advertise-host VALUE
- agent --advertise-url VALUE
- agent --bootstrap-port VALUE
- agent --bridge-http-port VALUE
- agent --bridge-port VALUE
- agent --bridge-protocol VALUE
- agent --bridge-protocol=1.2
- agent --bridge-protocol=nixl
- agent --bridge-timeout VALUE
- agent --cache-tokens VALUE
- agent --cluster-secret VALUE
- agent --dp-ranks VALUE
- agent --drain-timeout VALUE
- agent --engine VALUE
- agent --engine=lightllm
- agent --engine=openai
- agent --engine=sglang
- agent --engine=trtllm
- agent --engine=vllm
- agent --etcd VALUE
- agent --etcd-ca-cert VALUE
- agent --etcd-cert VALUE
- agent --etcd-key VALUE
- agent --etcd-password VALUE
- agent --etcd-user VALUE
- agent --help
- agent --host VALUE
- agent --kv-events
- agent --kv-events-endpoint VALUE
- agent --kv-replay-endpoint VALUE
- agent --label VALUE
- agent --label VALUE (repeated)
- agent --log-format VALUE
- agent --log-format=json
- agent --log-format=text
- agent --log-level VALUE
- agent --log-level=critical
- agent --log-level=debug
- agent --log-level=error
- agent --log-level=info
- agent --log-level=warning
- agent --log_level VALUE
- agent --max-model-len VALUE
- agent --model VALUE
- agent --no-kv-events
- agent --pairing VALUE
- agent --port VALUE
- agent --role VALUE
- agent --store VALUE
- agent --tokenizer VALUE
- agent --url VALUE
- agent --worker-api-key VALUE
- agent -h
- agent -l VALUE
- agent ARGUMENT...
- devengine --api-key VALUE
- devengine --block-size VALUE
- devengine --bootstrap-port VALUE
- devengine --cache-blocks VALUE
- devengine --clock-skew VALUE
- devengine --decode-seconds-per-token VALUE
- devengine --dp-size VALUE
- devengine --engine VALUE
- devengine --engine=lightllm
- devengine --engine=openai
- devengine --engine=sglang
- devengine --engine=trtllm
- devengine --engine=vllm
- devengine --help
- devengine --host VALUE
- devengine --internal-request-auth-key VALUE
- devengine --kv-event-buffer VALUE
- devengine --kv-events
- devengine --kv-events-endpoint VALUE
- devengine --kv-events-topic VALUE
- devengine --kv-replay-port VALUE
- devengine --log-format VALUE
- devengine --log-format=json
- devengine --log-format=text
- devengine --log-level VALUE
- devengine --log-level=critical
- devengine --log-level=debug
- devengine --log-level=error
- devengine --log-level=info
- devengine --log-level=warning
- devengine --log_level VALUE
- devengine --max-model-len VALUE
- devengine --model VALUE
- devengine --no-kv-events
- devengine --pd-master-port VALUE
- devengine --port VALUE
- devengine --prefill-tokens-per-second VALUE
- devengine --release VALUE
- devengine --role VALUE
- devengine --role=aggregated
- devengine --role=context
- devengine --role=decode
- devengine --role=generation
- devengine --role=prefill
- devengine --served-model-name VALUE
- devengine --simulated
- devengine --transfer-timeout VALUE
- devengine --workers VALUE
- devengine -h
- devengine -l VALUE
- drain --cluster-name VALUE
- drain --cluster-secret VALUE
- drain --etcd VALUE
- drain --etcd-ca-cert VALUE
- drain --etcd-cert VALUE
- drain --etcd-key VALUE
- drain --etcd-password VALUE
- drain --etcd-user VALUE
- drain --help
- drain --log-format VALUE
- drain --log-format=json
- drain --log-format=text
- drain --log-level VALUE
- drain --log-level=critical
- drain --log-level=debug
- drain --log-level=error
- drain --log-level=info
- drain --log-level=warning
- drain --log_level VALUE
- drain --store VALUE
- drain --timeout VALUE
- drain -h
- drain -l VALUE
- drain ARGUMENT
- monitor --advertise-host VALUE
- monitor --cluster-name VALUE
- monitor --cluster-secret VALUE
- monitor --etcd VALUE
- monitor --etcd-ca-cert VALUE
- monitor --etcd-cert VALUE
- monitor --etcd-key VALUE
- monitor --etcd-password VALUE
- monitor --etcd-user VALUE
- monitor --help
- monitor --host VALUE
- monitor --lease-ttl VALUE
- monitor --log-format VALUE
- monitor --log-format=json
- monitor --log-format=text
- monitor --log-level VALUE
- monitor --log-level=critical
- monitor --log-level=debug
- monitor --log-level=error
- monitor --log-level=info
- monitor --log-level=warning
- monitor --log_level VALUE
- monitor --port VALUE
- monitor --probe-interval VALUE
- monitor --probe-timeout VALUE
- monitor --store VALUE
- monitor --worker-api-key VALUE
- monitor -h
- monitor -l VALUE
- muster --help
- muster --version
- muster -h
- proxy --admin-host VALUE
- proxy --admin-port VALUE
- proxy --advertise-host VALUE
- proxy --allow-remote-workers
- proxy --allow-request-chat-template
- proxy --api-key VALUE
- proxy --api-key VALUE (repeated)
- proxy --balance-abs-threshold VALUE
- proxy --balance-rel-threshold VALUE
- proxy --cache-threshold VALUE
- proxy --client-timeout VALUE
- proxy --cluster-name VALUE
- proxy --cluster-secret VALUE
- proxy --config VALUE
- proxy --config_file VALUE
- proxy --connect-timeout VALUE
- proxy --context-router VALUE
- proxy --context-router=cache_aware
- proxy --context-router=kv_cache_aware
- proxy --context-router=load_balancing
- proxy --context-router=power_of_two
- proxy --context-router=predictive
- proxy --context-router=random
- proxy --context-router=round_robin
- proxy --decode VALUE
- proxy --decode VALUE (repeated)
- proxy --engine VALUE
- proxy --engine=lightllm
- proxy --engine=openai
- proxy --engine=sglang
- proxy --engine=trtllm
- proxy --engine=vllm
- proxy --etcd VALUE
- proxy --etcd-ca-cert VALUE
- proxy --etcd-cert VALUE
- proxy --etcd-key VALUE
- proxy --etcd-password VALUE
- proxy --etcd-user VALUE
- proxy --first-token-timeout VALUE
- proxy --generation-router VALUE
- proxy --generation-router=cache_aware
- proxy --generation-router=kv_cache_aware
- proxy --generation-router=load_balancing
- proxy --generation-router=power_of_two
- proxy --generation-router=predictive
- proxy --generation-router=random
- proxy --generation-router=round_robin
- proxy --help
- proxy --host VALUE
- proxy --internal-request-auth-key VALUE
- proxy --lightllm-api VALUE
- proxy --lightllm-api=native
- proxy --lightllm-api=tgi
- proxy --lightllm-api=tgi-list
- proxy --load-cap VALUE
- proxy --load-weight VALUE
- proxy --log-format VALUE
- proxy --log-format=json
- proxy --log-format=text
- proxy --log-level VALUE
- proxy --log-level=critical
- proxy --log-level=debug
- proxy --log-level=error
- proxy --log-level=info
- proxy --log-level=warning
- proxy --log_level VALUE
- proxy --max-batch-size VALUE
- proxy --max-body-bytes VALUE
- proxy --max-buffered-bytes VALUE
- proxy --max-local-prefill-length VALUE
- proxy --max-queue VALUE
- proxy --max-requests VALUE
- proxy --max-retries VALUE
- proxy --metadata-server-config-file VALUE
- proxy --metadata_server_config_file VALUE
- proxy --monitor
- proxy --no-allow-request-chat-template
- proxy --no-monitor
- proxy --no-resume-streams
- proxy --no-serve-cluster-storage
- proxy --no-shared-load
- proxy --no-track-routed-blocks
- proxy --otlp-endpoint VALUE
- proxy --perf-metrics-max-requests VALUE
- proxy --port VALUE
- proxy --prefill VALUE
- proxy --prefill VALUE (repeated)
- proxy --probe-interval VALUE
- proxy --probe-timeout VALUE
- proxy --processes VALUE
- proxy --record-auth-key VALUE
- proxy --report-addr VALUE
- proxy --report_addr VALUE
- proxy --request_timeout VALUE
- proxy --resume-streams
- proxy --reuse-port
- proxy --router VALUE
- proxy --router=cache_aware
- proxy --router=kv_cache_aware
- proxy --router=load_balancing
- proxy --router=power_of_two
- proxy --router=predictive
- proxy --router=random
- proxy --router=round_robin
- proxy --schedule-style VALUE
- proxy --schedule-style=context_first
- proxy --schedule-style=generation_first
- proxy --schedule_style VALUE
- proxy --serve-cluster-storage
- proxy --server-start-timeout VALUE
- proxy --server_start_timeout VALUE
- proxy --shared-load
- proxy --shutdown-delay VALUE
- proxy --shutdown-timeout VALUE
- proxy --silence-timeout VALUE
- proxy --store VALUE
- proxy --tls-cert VALUE
- proxy --tls-key VALUE
- proxy --tokenizer VALUE
- proxy --tokens-per-block VALUE
- proxy --track-routed-blocks
- proxy --use-tokens
- proxy --wait-for-worker VALUE
- proxy --worker-api-key VALUE
- proxy --worker-urls VALUE
- proxy --worker-urls VALUE (repeated)
- proxy -c VALUE
- proxy -h
- proxy -l VALUE
- proxy -m VALUE
- proxy -r VALUE
- proxy -s VALUE
- proxy -t VALUE
- status --cluster-name VALUE
- status --cluster-secret VALUE
- status --etcd VALUE
- status --etcd-ca-cert VALUE
- status --etcd-cert VALUE
- status --etcd-key VALUE
- status --etcd-password VALUE
- status --etcd-user VALUE
- status --help
- status --json
- status --log-format VALUE
- status --log-format=json
- status --log-format=text
- status --log-level VALUE
- status --log-level=critical
- status --log-level=debug
- status --log-level=error
- status --log-level=info
- status --log-level=warning
- status --log_level VALUE
- status --store VALUE
- status --watch
- status -h
- status -l VALUE
- store --allow-remote-workers
- store --cluster-secret VALUE
- store --help
- store --host VALUE
- store --log-format VALUE
- store --log-format=json
- store --log-format=text
- store --log-level VALUE
- store --log-level=critical
- store --log-level=debug
- store --log-level=error
- store --log-level=info
- store --log-level=warning
- store --log_level VALUE
- store --port VALUE
- store -h
- store -l VALUE
- undrain --cluster-name VALUE
- undrain --cluster-secret VALUE
- undrain --etcd VALUE
- undrain --etcd-ca-cert VALUE
- undrain --etcd-cert VALUE
- undrain --etcd-key VALUE
- undrain --etcd-password VALUE
- undrain --etcd-user VALUE
- undrain --help
- undrain --log-format VALUE
- undrain --log-format=json
- undrain --log-format=text
- undrain --log-level VALUE
- undrain --log-level=critical
- undrain --log-level=debug
- undrain --log-level=error
- undrain --log-level=info
- undrain --log-level=warning
- undrain --log_level VALUE
- undrain --store VALUE
- undrain -h
- undrain -l VALUE
- undrain ARGUMENT
- up --context VALUE
- up --engine VALUE
- up --engine=lightllm
- up --engine=openai
- up --engine=sglang
- up --engine=trtllm
- up --engine=vllm
- up --generation VALUE
- up --help
- up --model VALUE
- up --port VALUE
- up --proxies VALUE
- up --simulated
- up -h
- up ARGUMENT...
headers:
- agent takes authorization
- client gets retry-after with 429
- client gets x-muster-replica
- client gets x-muster-route
- client gets x-muster-route with context
- client gets x-muster-route with generation
- client gets x-muster-route with predicted-hit
- client gets x-muster-route with prompt
- client gets x-request-id
- monitor takes authorization
- proxy admin takes authorization
- proxy takes authorization
- worker gets traceparent
- worker gets tracestate
- worker gets x-correlation-id
- worker gets x-request-id
metrics:
- 'agent: counter muster_agent_engine_restarts_total'
- 'agent: counter muster_agent_incarnations_total'
- 'agent: counter muster_agent_kv_event_gaps_total'
- 'agent: counter muster_agent_kv_event_orphans_total'
- 'agent: counter muster_agent_kv_event_restarts_total'
- 'agent: counter muster_agent_kv_events_total'
- 'agent: counter process_cpu_seconds_total'
- 'agent: gauge muster_agent_cached_blocks'
- 'agent: gauge muster_agent_engine_up'
- 'agent: gauge muster_agent_feed_readers'
- 'agent: gauge muster_agent_kv_event_age_seconds'
- 'agent: gauge muster_agent_registered'
- 'agent: gauge muster_agent_state'
- 'agent: gauge muster_agent_state{state=draining}'
- 'agent: gauge muster_agent_state{state=parked}'
- 'agent: gauge muster_agent_state{state=serving}'
- 'agent: gauge muster_agent_store_stale_seconds'
- 'agent: gauge process_max_fds'
- 'agent: gauge process_open_fds'
- 'agent: gauge process_resident_memory_bytes'
- 'agent: gauge process_start_time_seconds'
- 'agent: gauge process_virtual_memory_bytes'
- 'monitor: counter muster_monitor_evictions_total'
- 'monitor: counter muster_monitor_kv_event_gaps_total'
- 'monitor: counter process_cpu_seconds_total'
- 'monitor: gauge muster_monitor_leader'
- 'monitor: gauge muster_monitor_load_feeds'
- 'monitor: gauge muster_monitor_proxies'
- 'monitor: gauge muster_monitor_store_stale_seconds'
- 'monitor: gauge muster_monitor_suspects'
- 'monitor: gauge muster_monitor_workers'
- 'monitor: gauge muster_monitor_workers{role=aggregated}'
- 'monitor: gauge muster_monitor_workers{role=context}'
- 'monitor: gauge muster_monitor_workers{role=generation}'
- 'monitor: gauge muster_monitor_workers{state=draining}'
- 'monitor: gauge muster_monitor_workers{state=parked}'
- 'monitor: gauge muster_monitor_workers{state=serving}'
- 'monitor: gauge process_max_fds'
- 'monitor: gauge process_open_fds'
- 'monitor: gauge process_resident_memory_bytes'
- 'monitor: gauge process_start_time_seconds'
- 'monitor: gauge process_virtual_memory_bytes'
- 'proxy admin: counter muster_proxy_compared_predicted_tokens_total'
- 'proxy admin: counter muster_proxy_compared_predicted_tokens_total{model}'
- 'proxy admin: counter muster_proxy_compared_prompt_tokens_total'
- 'proxy admin: counter muster_proxy_compared_prompt_tokens_total{model}'
- 'proxy admin: counter muster_proxy_departures_total'
- 'proxy admin: counter muster_proxy_departures_total{reason=evicted}'
- 'proxy admin: counter muster_proxy_departures_total{reason=left}'
- 'proxy admin: counter muster_proxy_departures_total{reason=replaced}'
- 'proxy admin: counter muster_proxy_departures_total{reason=vanished}'
- 'proxy admin: counter muster_proxy_output_events_total'
- 'proxy admin: counter muster_proxy_output_events_total{model}'
- 'proxy admin: counter muster_proxy_predicted_cached_tokens_total'
- 'proxy admin: counter muster_proxy_predicted_cached_tokens_total{model}'
- 'proxy admin: counter muster_proxy_prompt_tokens_total'
- 'proxy admin: counter muster_proxy_prompt_tokens_total{model}'
- 'proxy admin: counter muster_proxy_reported_cached_tokens_total'
- 'proxy admin: counter muster_proxy_reported_cached_tokens_total{model}'
- 'proxy admin: counter muster_proxy_requests_total'
- 'proxy admin: counter muster_proxy_requests_total{model}'
- 'proxy admin: counter muster_proxy_requests_total{status}'
- 'proxy admin: counter muster_proxy_resumes_total'
- 'proxy admin: counter muster_proxy_resumes_total{model}'
- 'proxy admin: counter muster_proxy_retries_total'
- 'proxy admin: counter muster_proxy_retries_total{model}'
- 'proxy admin: counter muster_proxy_worker_faults_total'
- 'proxy admin: counter muster_proxy_worker_faults_total{cause=busy}'
- 'proxy admin: counter muster_proxy_worker_faults_total{cause=cut}'
- 'proxy admin: counter muster_proxy_worker_faults_total{cause=disputed}'
- 'proxy admin: counter muster_proxy_worker_faults_total{cause=error}'
- 'proxy admin: counter muster_proxy_worker_faults_total{cause=evicted}'
- 'proxy admin: counter muster_proxy_worker_faults_total{cause=late}'
- 'proxy admin: counter muster_proxy_worker_faults_total{cause=silent}'
- 'proxy admin: counter muster_proxy_worker_faults_total{cause=stale}'
- 'proxy admin: counter muster_proxy_worker_faults_total{cause=unreachable}'
- 'proxy admin: counter muster_proxy_worker_faults_total{role=aggregated}'
- 'proxy admin: counter muster_proxy_worker_faults_total{role=context}'
- 'proxy admin: counter muster_proxy_worker_faults_total{role=generation}'
- 'proxy admin: counter muster_proxy_worker_feed_resets_total'
- 'proxy admin: counter muster_proxy_worker_feed_resets_total{model}'
- 'proxy admin: counter muster_proxy_worker_feed_resets_total{role}'
- 'proxy admin: counter muster_proxy_worker_feed_resets_total{worker}'
- 'proxy admin: counter process_cpu_seconds_total'
- 'proxy admin: gauge muster_proxy_avoided_pairs'
- 'proxy admin: gauge muster_proxy_model_ready'
- 'proxy admin: gauge muster_proxy_model_ready{model}'
- 'proxy admin: gauge muster_proxy_open_requests'
- 'proxy admin: gauge muster_proxy_peers'
- 'proxy admin: gauge muster_proxy_queued_requests'
- 'proxy admin: gauge muster_proxy_ready'
- 'proxy admin: gauge muster_proxy_store_stale_seconds'
- 'proxy admin: gauge muster_proxy_tokenizer_loaded'
- 'proxy admin: gauge muster_proxy_tokenizer_loaded{model}'
- 'proxy admin: gauge muster_proxy_worker_active_tokens'
- 'proxy admin: gauge muster_proxy_worker_active_tokens{model}'
- 'proxy admin: gauge muster_proxy_worker_active_tokens{role}'
- 'proxy admin: gauge muster_proxy_worker_active_tokens{worker}'
- 'proxy admin: gauge muster_proxy_worker_backlog_tokens'
- 'proxy admin: gauge muster_proxy_worker_backlog_tokens{model}'
- 'proxy admin: gauge muster_proxy_worker_backlog_tokens{role}'
- 'proxy admin: gauge muster_proxy_worker_backlog_tokens{worker}'
- 'proxy admin: gauge muster_proxy_worker_breaker_state'
- 'proxy admin: gauge muster_proxy_worker_breaker_state{model}'
- 'proxy admin: gauge muster_proxy_worker_breaker_state{role}'
- 'proxy admin: gauge muster_proxy_worker_breaker_state{worker}'
- 'proxy admin: gauge muster_proxy_worker_cached_tokens'
- 'proxy admin: gauge muster_proxy_worker_cached_tokens{model}'
- 'proxy admin: gauge muster_proxy_worker_cached_tokens{role}'
- 'proxy admin: gauge muster_proxy_worker_cached_tokens{worker}'
- 'proxy admin: gauge muster_proxy_worker_feed_age_seconds'
- 'proxy admin: gauge muster_proxy_worker_feed_age_seconds{model}'
- 'proxy admin: gauge muster_proxy_worker_feed_age_seconds{role}'
- 'proxy admin: gauge muster_proxy_worker_feed_age_seconds{worker}'
- 'proxy admin: gauge muster_proxy_worker_feed_up'
- 'proxy admin: gauge muster_proxy_worker_feed_up{model}'
- 'proxy admin: gauge muster_proxy_worker_feed_up{role}'
- 'proxy admin: gauge muster_proxy_worker_feed_up{worker}'
- 'proxy admin: gauge muster_proxy_worker_requests'
- 'proxy admin: gauge muster_proxy_worker_requests{model}'
- 'proxy admin: gauge muster_proxy_worker_requests{role}'
- 'proxy admin: gauge muster_proxy_worker_requests{worker}'
- 'proxy admin: gauge process_max_fds'
- 'proxy admin: gauge process_open_fds'
- 'proxy admin: gauge process_resident_memory_bytes'
- 'proxy admin: gauge process_start_time_seconds'
- 'proxy admin: gauge process_virtual_memory_bytes'
- 'proxy admin: histogram muster_proxy_inter_token_seconds'
- 'proxy admin: histogram muster_proxy_inter_token_seconds{le}'
- 'proxy admin: histogram muster_proxy_inter_token_seconds{model}'
- 'proxy admin: histogram muster_proxy_queue_wait_seconds'
- 'proxy admin: histogram muster_proxy_queue_wait_seconds{le}'
- 'proxy admin: histogram muster_proxy_queue_wait_seconds{model}'
- 'proxy admin: histogram muster_proxy_request_duration_seconds'
- 'proxy admin: histogram muster_proxy_request_duration_seconds{le}'
- 'proxy admin: histogram muster_proxy_request_duration_seconds{model}'
- 'proxy admin: histogram muster_proxy_ttft_seconds'
- 'proxy admin: histogram muster_proxy_ttft_seconds{le}'
- 'proxy admin: histogram muster_proxy_ttft_seconds{model}'
- 'proxy: counter ctx_completed_requests_total'
- 'proxy: counter ctx_error_requests_total'
- 'proxy: counter ctx_retry_requests_total'
- 'proxy: counter ctx_total_requests_total'
- 'proxy: counter gen_completed_requests_total'
- 'proxy: counter gen_error_requests_total'
- 'proxy: counter gen_retry_requests_total'
- 'proxy: counter gen_total_requests_total'
- 'proxy: counter http_exceptions_total'
- 'proxy: counter internal_errors_total'
- 'proxy: counter nonstream_requests_total'
- 'proxy: counter process_cpu_seconds_total'
- 'proxy: counter stream_requests_total'
- 'proxy: counter total_requests_total'
- 'proxy: counter total_responses_total'
- 'proxy: counter validation_exceptions_total'
- 'proxy: gauge process_max_fds'
- 'proxy: gauge process_open_fds'
- 'proxy: gauge process_resident_memory_bytes'
- 'proxy: gauge process_start_time_seconds'
- 'proxy: gauge process_virtual_memory_bytes'
- 'proxy: histogram ctx_complete_latency_seconds'
- 'proxy: histogram ctx_complete_latency_seconds{le}'
- 'proxy: histogram ctx_first_token_latency_seconds'
- 'proxy: histogram ctx_first_token_latency_seconds{le}'
- 'proxy: histogram ctx_per_token_latency_seconds'
- 'proxy: histogram ctx_per_token_latency_seconds{le}'
- 'proxy: histogram gen_complete_latency_seconds'
- 'proxy: histogram gen_complete_latency_seconds{le}'
- 'proxy: histogram gen_first_token_latency_seconds'
- 'proxy: histogram gen_first_token_latency_seconds{le}'
- 'proxy: histogram gen_per_token_latency_seconds'
- 'proxy: histogram gen_per_token_latency_seconds{le}'
- 'proxy: histogram queue_latency_seconds'
- 'proxy: histogram queue_latency_seconds{le}'
other routers' flags:
- --backend vllm means --engine vllm
- --cb-failure-threshold is accepted
- --cb-success-threshold is accepted
- --cb-timeout-duration-secs is accepted
- --cb-window-duration-secs is accepted
- --decode-policy random means --generation-router random
- --disable-circuit-breaker is accepted
- --disable-health-check is accepted
- --disable-retries means --max-retries=0
- --dp-aware is accepted
- --enable-igw is accepted
- --enable-trace is accepted
- --eviction-interval-secs is accepted
- --health-check-endpoint is accepted
- --health-check-interval-secs 7 means --probe-interval 7
- --health-check-timeout-secs 7 means --probe-timeout 7
- --health-failure-threshold is accepted
- --health-success-threshold is accepted
- --log-dir is accepted
- --max-concurrent-requests is accepted
- --max-payload-size 7 means --max-body-bytes 7
- --max-tree-size is accepted
- --metrics-log-interval is accepted
- --mini-lb is accepted
- --model-path FILE means --tokenizer FILE
- --no-telemetry is accepted
- --otlp-traces-endpoint http://collector means --otlp-endpoint http://collector
- --pd-disaggregation is accepted
- --policy random means --router random
- --prefill-policy random means --context-router random
- --prometheus-duration-buckets is accepted
- --prometheus-host is accepted
- --prometheus-port 7 means --admin-port 7
- --queue-size is accepted
- --queue-timeout-secs is accepted
- --request-id-headers is accepted
- --request-timeout-secs 7 means --first-token-timeout 7
- --retry-backoff-multiplier is accepted
- --retry-initial-backoff-ms is accepted
- --retry-jitter-factor is accepted
- --retry-max-backoff-ms is accepted
- --retry-max-retries 7 means --max-retries 7
- --shutdown-grace-period-secs 7 means --shutdown-timeout 7
- --telemetry is accepted
- --tls-cert-path FILE means --tls-cert FILE
- --tls-key-path FILE means --tls-key FILE
- --tokenizer-path FILE means --tokenizer FILE
- --vllm-pd-disaggregation is accepted
- --worker-startup-check-interval is accepted
- --worker-startup-timeout-secs 7 means --server-start-timeout 7
- -l internal_error means -l critical
- -l trace means -l debug
- -l verbose means -l debug
- -l warn means -l warning
other variables:
- OPENBLAS_NUM_THREADS
- OTEL_EXPORTER_OTLP_PROTOCOL
- OTEL_EXPORTER_OTLP_TRACES_PROTOCOL
- OTEL_SERVICE_NAME
- TRTLLM_DISAGG_BENCHMARK_GEN_ONLY
- TRTLLM_DISAGG_NO_RETRY
python:
  controlplane.dashboard:Dashboard: (monitor, store)
  controlplane.dashboard:Dashboard.run: async ()
  controlplane.dashboard:OPEN_PATHS: value
  controlplane.detection:DetectionError: (*args)
  controlplane.detection:EventSource: (rank, endpoint, replay_endpoint=...)
  controlplane.detection:EventSource.endpoint: value
  controlplane.detection:EventSource.rank: value
  controlplane.detection:EventSource.replay_endpoint: value
  controlplane.detection:Facts: (engine, role, model=..., version=..., pairing=..., bootstrap_port=..., dp_ranks=..., tokenizer=..., max_model_len=..., cache_tokens=..., event_sources=...)
  controlplane.detection:Facts.bootstrap_port: value
  controlplane.detection:Facts.cache_tokens: value
  controlplane.detection:Facts.dp_ranks: value
  controlplane.detection:Facts.engine: value
  controlplane.detection:Facts.event_sources: value
  controlplane.detection:Facts.max_model_len: value
  controlplane.detection:Facts.model: value
  controlplane.detection:Facts.pairing: value
  controlplane.detection:Facts.role: value
  controlplane.detection:Facts.tokenizer: value
  controlplane.detection:Facts.version: value
  controlplane.detection:Facts.worker: (*, role=..., **fields)
  controlplane.detection:NoAnswer: (*args)
  controlplane.detection:detect: async (client, url, engine=...)
  controlplane.feeds.cache:CacheChanges: (block_tokens=..., ranks=...)
  controlplane.feeds.cache:CacheChanges.block_tokens: value
  controlplane.feeds.cache:CacheChanges.ranks: value
  controlplane.feeds.cache:RankChanges: (rank, cleared=..., removed=..., stored=...)
  controlplane.feeds.cache:RankChanges.cleared: value
  controlplane.feeds.cache:RankChanges.rank: value
  controlplane.feeds.cache:RankChanges.removed: value
  controlplane.feeds.cache:RankChanges.stored: value
  controlplane.feeds.load:Claim: (model, serial, due_in, age, home, uncached, uncached_elsewhere, tolled)
  controlplane.feeds.load:Claim.age: value
  controlplane.feeds.load:Claim.due_in: value
  controlplane.feeds.load:Claim.home: value
  controlplane.feeds.load:Claim.model: value
  controlplane.feeds.load:Claim.serial: value
  controlplane.feeds.load:Claim.tolled: value
  controlplane.feeds.load:Claim.uncached: value
  controlplane.feeds.load:Claim.uncached_elsewhere: value
  controlplane.feeds.load:LoadReport: (revision, workers=..., gone=..., routed=..., claims=...)
  controlplane.feeds.load:LoadReport.claims: value
  controlplane.feeds.load:LoadReport.gone: value
  controlplane.feeds.load:LoadReport.revision: value
  controlplane.feeds.load:LoadReport.routed: value
  controlplane.feeds.load:LoadReport.workers: value
  controlplane.feeds.load:Pace: (samples=..., tokens=..., busy=..., alone=..., best_latency=..., best_per_token=..., queues=...)
  controlplane.feeds.load:Pace.alone: value
  controlplane.feeds.load:Pace.best_latency: value
  controlplane.feeds.load:Pace.best_per_token: value
  controlplane.feeds.load:Pace.busy: value
  controlplane.feeds.load:Pace.queues: value
  controlplane.feeds.load:Pace.samples: value
  controlplane.feeds.load:Pace.tokens: value
  controlplane.feeds.load:RankLoad: (active=..., tokens=..., prefilling=..., backlog=..., waiting=..., prefills=..., pace=...)
  controlplane.feeds.load:RankLoad.active: value
  controlplane.feeds.load:RankLoad.backlog: value
  controlplane.feeds.load:RankLoad.pace: value
  controlplane.feeds.load:RankLoad.prefilling: value
  controlplane.feeds.load:RankLoad.prefills: value
  controlplane.feeds.load:RankLoad.tokens: value
  controlplane.feeds.load:RankLoad.waiting: value
  controlplane.feeds.load:Routed: (worker, rank, keys)
  controlplane.feeds.load:Routed.keys: value
  controlplane.feeds.load:Routed.rank: value
  controlplane.feeds.load:Routed.worker: value
  controlplane.feeds.load:WorkerLoad: (requests=..., progress=..., ranks=...)
  controlplane.feeds.load:WorkerLoad.progress: value
  controlplane.feeds.load:WorkerLoad.ranks: value
  controlplane.feeds.load:WorkerLoad.requests: value
  controlplane.feeds:Feed: (snapshot)
  controlplane.feeds:Feed.disconnect: ()
  controlplane.feeds:Feed.has_readers: value
  controlplane.feeds:Feed.publish: (delta)
  controlplane.feeds:Feed.readers: value
  controlplane.feeds:Feed.response: ()
  controlplane.feeds:Reader: (*args, **kwargs)
  controlplane.feeds:Reader.apply: (delta, /)
  controlplane.feeds:Reader.lost: ()
  controlplane.feeds:Reader.reset: (snapshot, /)
  controlplane.feeds:follow: async (url, frame_type, reader, *, secret)
  controlplane.kv_events:CacheRelay: ()
  controlplane.kv_events:CacheRelay.blocks: value
  controlplane.kv_events:CacheRelay.expected: (rank)
  controlplane.kv_events:CacheRelay.receive: (rank, number, events, *, cascade=...)
  controlplane.kv_events:CacheRelay.reset: ()
  controlplane.kv_events:CacheRelay.restart: (rank)
  controlplane.kv_events:CacheRelay.snapshot: ()
  controlplane.kv_events:read_trtllm_events: async (client, url, relay, request_finished)
  controlplane.monitor:Monitor: (store, url, settings)
  controlplane.monitor:Monitor.run: async ()
  controlplane.monitor:MonitorSettings: (*, secret=..., worker_api_key=..., cluster_name=..., timing=..., lease_ttl=...)
  controlplane.monitor:MonitorSettings.cluster_name: value
  controlplane.monitor:MonitorSettings.lease_ttl: value
  controlplane.monitor:MonitorSettings.secret: value
  controlplane.monitor:MonitorSettings.timing: value
  controlplane.monitor:MonitorSettings.worker_api_key: value
  controlplane.overview:Overview: (*, version=..., ready, unready_reasons, warnings=..., monitor_url=..., workers=..., proxies=..., evictions=...)
  controlplane.overview:Overview.evictions: value
  controlplane.overview:Overview.monitor_url: value
  controlplane.overview:Overview.proxies: value
  controlplane.overview:Overview.ready: value
  controlplane.overview:Overview.unready_reasons: value
  controlplane.overview:Overview.version: value
  controlplane.overview:Overview.warnings: value
  controlplane.overview:Overview.workers: value
  controlplane.overview:ProxyRow: (*, id, url, admin_url, unready_reason, requests, queued)
  controlplane.overview:ProxyRow.admin_url: value
  controlplane.overview:ProxyRow.id: value
  controlplane.overview:ProxyRow.queued: value
  controlplane.overview:ProxyRow.requests: value
  controlplane.overview:ProxyRow.unready_reason: value
  controlplane.overview:ProxyRow.url: value
  controlplane.overview:WorkerRow: (*, id, url, role, model, engine, state, requests, active_tokens, backlog_tokens, cached_tokens, cache_capacity, feed, breaker)
  controlplane.overview:WorkerRow.active_tokens: value
  controlplane.overview:WorkerRow.backlog_tokens: value
  controlplane.overview:WorkerRow.breaker: value
  controlplane.overview:WorkerRow.cache_capacity: value
  controlplane.overview:WorkerRow.cached_tokens: value
  controlplane.overview:WorkerRow.engine: value
  controlplane.overview:WorkerRow.feed: value
  controlplane.overview:WorkerRow.id: value
  controlplane.overview:WorkerRow.model: value
  controlplane.overview:WorkerRow.requests: value
  controlplane.overview:WorkerRow.role: value
  controlplane.overview:WorkerRow.state: value
  controlplane.overview:WorkerRow.url: value
  controlplane.overview:gather: async (client, roster)
  controlplane.store:BuiltinSettings: (url, secret=...)
  controlplane.store:BuiltinSettings.parse: (url, secret=...)
  controlplane.store:BuiltinSettings.secret: value
  controlplane.store:BuiltinSettings.url: value
  controlplane.store:Changes: (revision, entries, complete=...)
  controlplane.store:Changes.complete: value
  controlplane.store:Changes.entries: value
  controlplane.store:Changes.revision: value
  controlplane.store:Entry: (value, lease, created)
  controlplane.store:Entry.created: value
  controlplane.store:Entry.lease: value
  controlplane.store:Entry.value: value
  controlplane.store:EtcdSettings: (urls, ca_cert=..., cert=..., key=..., user=..., password=...)
  controlplane.store:EtcdSettings.LOCAL: value
  controlplane.store:EtcdSettings.ca_cert: value
  controlplane.store:EtcdSettings.cert: value
  controlplane.store:EtcdSettings.key: value
  controlplane.store:EtcdSettings.parse: (urls, **credentials)
  controlplane.store:EtcdSettings.password: value
  controlplane.store:EtcdSettings.tls: value
  controlplane.store:EtcdSettings.urls: value
  controlplane.store:EtcdSettings.user: value
  controlplane.store:LeaseLost: (*args)
  controlplane.store:Put: (value, lease=...)
  controlplane.store:Put.lease: value
  controlplane.store:Put.value: value
  controlplane.store:Store: ()
  controlplane.store:Store.__aenter__: async ()
  controlplane.store:Store.__aexit__: async (*_)
  controlplane.store:Store.close: async ()
  controlplane.store:Store.commit: async (writes, expect=...)
  controlplane.store:Store.get: async (key)
  controlplane.store:Store.grant: async (ttl)
  controlplane.store:Store.read: async (prefixes)
  controlplane.store:Store.renew: async (lease)
  controlplane.store:Store.revoke: async (lease)
  controlplane.store:Store.watch: (prefixes)
  controlplane.store:StoreError: (*args)
  controlplane.store:StoreSettings: value
  controlplane.store:connect: (settings)
  devengine.contracts.lightllm:LightLlm: (worker)
  devengine.contracts.lightllm:LightLlm.check: (call)
  devengine.contracts.lightllm:LightLlm.choice_fields: (call, index, steps)
  devengine.contracts.lightllm:LightLlm.complete: async (exchange, faults, *, chat)
  devengine.contracts.lightllm:LightLlm.default_completion_tokens: value
  devengine.contracts.lightllm:LightLlm.error_body: (message, status)
  devengine.contracts.lightllm:LightLlm.error_event: (error)
  devengine.contracts.lightllm:LightLlm.error_response: (exchange, error, status)
  devengine.contracts.lightllm:LightLlm.failure_status: value
  devengine.contracts.lightllm:LightLlm.handle: async (exchange)
  devengine.contracts.lightllm:LightLlm.health: async (exchange)
  devengine.contracts.lightllm:LightLlm.inference: (handler)
  devengine.contracts.lightllm:LightLlm.model_card: ()
  devengine.contracts.lightllm:LightLlm.open_stream: (call, index, chunk)
  devengine.contracts.lightllm:LightLlm.owner: value
  devengine.contracts.lightllm:LightLlm.plan: (call)
  devengine.contracts.lightllm:LightLlm.prompts: (call)
  devengine.contracts.lightllm:LightLlm.record: (exchange)
  devengine.contracts.lightllm:LightLlm.releases: value
  devengine.contracts.lightllm:LightLlm.start: async ()
  devengine.contracts.sglang:SgLang: (worker)
  devengine.contracts.sglang:SgLang.check: (call)
  devengine.contracts.sglang:SgLang.choice_fields: (call, index, steps)
  devengine.contracts.sglang:SgLang.complete: async (exchange, faults, *, chat)
  devengine.contracts.sglang:SgLang.default_completion_tokens: value
  devengine.contracts.sglang:SgLang.error_body: (message, status)
  devengine.contracts.sglang:SgLang.error_event: (error)
  devengine.contracts.sglang:SgLang.error_response: (exchange, error, status)
  devengine.contracts.sglang:SgLang.failure_status: value
  devengine.contracts.sglang:SgLang.handle: async (exchange)
  devengine.contracts.sglang:SgLang.health: async (exchange)
  devengine.contracts.sglang:SgLang.inference: (handler)
  devengine.contracts.sglang:SgLang.model_card: ()
  devengine.contracts.sglang:SgLang.open_stream: (call, index, chunk)
  devengine.contracts.sglang:SgLang.owner: value
  devengine.contracts.sglang:SgLang.plan: (call)
  devengine.contracts.sglang:SgLang.prompts: (call)
  devengine.contracts.sglang:SgLang.record: (exchange)
  devengine.contracts.sglang:SgLang.releases: value
  devengine.contracts.sglang:SgLang.start: async ()
  devengine.contracts.trtllm:TensorRtLlm: (worker)
  devengine.contracts.trtllm:TensorRtLlm.check: (call)
  devengine.contracts.trtllm:TensorRtLlm.choice_fields: (call, index, steps)
  devengine.contracts.trtllm:TensorRtLlm.complete: async (exchange, faults, *, chat)
  devengine.contracts.trtllm:TensorRtLlm.default_completion_tokens: value
  devengine.contracts.trtllm:TensorRtLlm.error_body: (message, status)
  devengine.contracts.trtllm:TensorRtLlm.error_event: (error)
  devengine.contracts.trtllm:TensorRtLlm.error_response: (exchange, error, status)
  devengine.contracts.trtllm:TensorRtLlm.failure_status: value
  devengine.contracts.trtllm:TensorRtLlm.handle: async (exchange)
  devengine.contracts.trtllm:TensorRtLlm.health: async (exchange)
  devengine.contracts.trtllm:TensorRtLlm.inference: (handler)
  devengine.contracts.trtllm:TensorRtLlm.model_card: ()
  devengine.contracts.trtllm:TensorRtLlm.open_stream: (call, index, chunk)
  devengine.contracts.trtllm:TensorRtLlm.owner: value
  devengine.contracts.trtllm:TensorRtLlm.plan: (call)
  devengine.contracts.trtllm:TensorRtLlm.prompts: (call)
  devengine.contracts.trtllm:TensorRtLlm.record: (exchange)
  devengine.contracts.trtllm:TensorRtLlm.releases: value
  devengine.contracts.trtllm:TensorRtLlm.start: async ()
  devengine.contracts.vllm:Vllm: (worker)
  devengine.contracts.vllm:Vllm.check: (call)
  devengine.contracts.vllm:Vllm.choice_fields: (call, index, steps)
  devengine.contracts.vllm:Vllm.complete: async (exchange, faults, *, chat)
  devengine.contracts.vllm:Vllm.default_completion_tokens: value
  devengine.contracts.vllm:Vllm.error_body: (message, status)
  devengine.contracts.vllm:Vllm.error_event: (error)
  devengine.contracts.vllm:Vllm.error_response: (exchange, error, status)
  devengine.contracts.vllm:Vllm.failure_status: value
  devengine.contracts.vllm:Vllm.handle: async (exchange)
  devengine.contracts.vllm:Vllm.health: async (exchange)
  devengine.contracts.vllm:Vllm.inference: (handler)
  devengine.contracts.vllm:Vllm.model_card: ()
  devengine.contracts.vllm:Vllm.open_stream: (call, index, chunk)
  devengine.contracts.vllm:Vllm.owner: value
  devengine.contracts.vllm:Vllm.plan: (call)
  devengine.contracts.vllm:Vllm.prompts: (call)
  devengine.contracts.vllm:Vllm.record: (exchange)
  devengine.contracts.vllm:Vllm.releases: value
  devengine.contracts.vllm:Vllm.start: async ()
  devengine.simulated:WORDS: value
  devengine.simulated:expected_ids: (prompt, max_tokens=..., *, seed=..., **template_arguments)
  devengine.simulated:expected_text: (prompt, max_tokens=..., *, stop=..., **options)
  devengine.simulated:prompt_ids: (prompt, **template_arguments)
  devengine:SIMULATED_TOKENIZER: value
  proxy.api.lightllm:Generation: (placer, variant)
  proxy.api.lightllm:LightLlmInfo: (placer, client, unready_reason)
  proxy.api.lightllm:Variant: (value)
  proxy.api.lightllm:Variant.NATIVE: value
  proxy.api.lightllm:Variant.TGI: value
  proxy.api.lightllm:Variant.TGI_LIST: value
  proxy.placement:Ask: (fields, max_tokens=..., engines=..., aggregated_only=..., avoid=..., prompt=..., first_asked=...)
  proxy.placement:Ask.aggregated_only: value
  proxy.placement:Ask.avoid: value
  proxy.placement:Ask.engines: value
  proxy.placement:Ask.fields: value
  proxy.placement:Ask.first_asked: value
  proxy.placement:Ask.max_tokens: value
  proxy.placement:Ask.prompt: value
  proxy.placement:Ask.streamed: value
  proxy.placement:Booking: (ledger, target, tokens, now)
  proxy.placement:Booking.credit: (keys, renewed)
  proxy.placement:Booking.failed: (*, certain, stalled=...)
  proxy.placement:Booking.guess_prefill: (prompt_tokens)
  proxy.placement:Booking.leg: value
  proxy.placement:Booking.pair: value
  proxy.placement:Booking.predicted_hit: value
  proxy.placement:Booking.prefilled: (cached_tokens=...)
  proxy.placement:Booking.rank: value
  proxy.placement:Booking.release: ()
  proxy.placement:Booking.succeeded: ()
  proxy.placement:Booking.target: value
  proxy.placement:Booking.time_prefill: (prompt_tokens)
  proxy.placement:Booking.worker: value
  proxy.placement:Model: (name, tokenizer=..., tokenizer_name=..., tokenizer_error=...)
  proxy.placement:Model.name: value
  proxy.placement:Model.tokenizer: value
  proxy.placement:Model.tokenizer_error: value
  proxy.placement:Model.tokenizer_name: value
  proxy.placement:NotReady: (*args)
  proxy.placement:Placement: (context, generation, prompt_tokens, queued)
  proxy.placement:Placement.context: value
  proxy.placement:Placement.generation: value
  proxy.placement:Placement.move_generation: ()
  proxy.placement:Placement.prompt_tokens: value
  proxy.placement:Placement.queued: value
  proxy.placement:Placement.release: ()
  proxy.placement:Placer: (settings, replica_id, secret)
  proxy.placement:Placer.apply: (update)
  proxy.placement:Placer.describe: ()
  proxy.placement:Placer.load_changed: ()
  proxy.placement:Placer.models: ()
  proxy.placement:Placer.note_progress: (worker_id)
  proxy.placement:Placer.now: ()
  proxy.placement:Placer.place: async (model, ask)
  proxy.placement:Placer.resolve: (name)
  proxy.placement:Placer.run: async ()
  proxy.placement:Placer.unready_reason: ()
  proxy.placement:Placer.wake_at: (when)
  proxy.placement:QueueFull: (retry_after)
  proxy.placement:Refusal: (*args)
  proxy.placement:RoutingSettings: (context=..., generation=..., aggregated=..., tokenizer=..., max_queue=..., max_local_prefill_length=..., shared_load=..., minimal_instances=...)
  proxy.placement:RoutingSettings.aggregated: value
  proxy.placement:RoutingSettings.context: value
  proxy.placement:RoutingSettings.generation: value
  proxy.placement:RoutingSettings.max_local_prefill_length: value
  proxy.placement:RoutingSettings.max_queue: value
  proxy.placement:RoutingSettings.minimal_instances: value
  proxy.placement:RoutingSettings.of_role: (role)
  proxy.placement:RoutingSettings.shared_load: value
  proxy.placement:RoutingSettings.tokenizer: value
  proxy.placement:RoutingStatus: (policies, models, workers, queued, peers, avoided_pairs)
  proxy.placement:RoutingStatus.avoided_pairs: value
  proxy.placement:RoutingStatus.models: value
  proxy.placement:RoutingStatus.peers: value
  proxy.placement:RoutingStatus.policies: value
  proxy.placement:RoutingStatus.queued: value
  proxy.placement:RoutingStatus.workers: value
  proxy.placement:UnknownModel: (served)
  proxy.placement:Unservable: (*args)
  proxy.prompts:ChatTokenizer: (tokenizer, templates)
  proxy.prompts:ChatTokenizer.decode: (ids, skip_special_tokens=...)
  proxy.prompts:ChatTokenizer.encode: (text)
  proxy.prompts:ChatTokenizer.encode_prompt: async (fields)
  proxy.prompts:ChatTokenizer.read: (fields)
  proxy.prompts:TokenizerUnavailable: (*args)
  proxy.prompts:Untokenizable: (*args)
  proxy.prompts:load_tokenizer: (name)
record fields:
- 'muster/epoch: schema'
- 'muster/epoch: schema is 1'
- 'muster/epoch: time'
- 'muster/leader: id'
- 'muster/leader: schema'
- 'muster/leader: schema is 1'
- 'muster/leader: url'
- 'muster/proxies/: admin_url'
- 'muster/proxies/: id'
- 'muster/proxies/: schema'
- 'muster/proxies/: schema is 1'
- 'muster/proxies/: url'
- 'trtllm/: agent_url'
- 'trtllm/: bootstrap_port'
- 'trtllm/: cache_tokens'
- 'trtllm/: dp_ranks'
- 'trtllm/: engine'
- 'trtllm/: feed_url'
- 'trtllm/: labels'
- 'trtllm/: max_model_len'
- 'trtllm/: model'
- 'trtllm/: pairing'
- 'trtllm/: schema'
- 'trtllm/: schema is 1'
- 'trtllm/: server_role'
- 'trtllm/: source'
- 'trtllm/: state'
- 'trtllm/: tokenizer'
- 'trtllm/: url'
- 'trtllm/: version'
routes:
- 'agent: GET /drain'
- 'agent: GET /feeds/cache'
- 'agent: GET /health'
- 'agent: GET /metrics'
- 'agent: HEAD /health'
- 'agent: POST /drain'
- 'agent: POST /undrain'
- 'devengine lightllm 1.2: GET /dev/stats'
- 'devengine lightllm 1.2: GET /get_model_name'
- 'devengine lightllm 1.2: GET /get_server_info'
- 'devengine lightllm 1.2: GET /health'
- 'devengine lightllm 1.2: GET /healthz'
- 'devengine lightllm 1.2: GET /liveness'
- 'devengine lightllm 1.2: GET /readiness'
- 'devengine lightllm 1.2: GET /token_load'
- 'devengine lightllm 1.2: GET /v1/models'
- 'devengine lightllm 1.2: POST /'
- 'devengine lightllm 1.2: POST /dev/faults'
- 'devengine lightllm 1.2: POST /generate'
- 'devengine lightllm 1.2: POST /generate_stream'
- 'devengine lightllm 1.2: POST /get_score'
- 'devengine lightllm 1.2: POST /tokens'
- 'devengine lightllm 1.2: POST /v1/chat/completions'
- 'devengine lightllm 1.2: POST /v1/completions'
- 'devengine sglang 0.5.4: GET /dev/stats'
- 'devengine sglang 0.5.4: GET /flush_cache'
- 'devengine sglang 0.5.4: GET /get_load'
- 'devengine sglang 0.5.4: GET /get_model_info'
- 'devengine sglang 0.5.4: GET /get_server_info'
- 'devengine sglang 0.5.4: GET /health'
- 'devengine sglang 0.5.4: GET /health_generate'
- 'devengine sglang 0.5.4: GET /v1/models'
- 'devengine sglang 0.5.4: POST /abort_request'
- 'devengine sglang 0.5.4: POST /dev/faults'
- 'devengine sglang 0.5.4: POST /flush_cache'
- 'devengine sglang 0.5.4: POST /generate'
- 'devengine sglang 0.5.4: POST /v1/chat/completions'
- 'devengine sglang 0.5.4: POST /v1/completions'
- 'devengine sglang 0.5.4: POST /v1/embeddings'
- 'devengine sglang 0.5.4: POST /v1/rerank'
- 'devengine sglang 0.5.4: POST /v1/responses'
- 'devengine sglang 0.5.4: PUT /generate'
- 'devengine sglang 1.0.1: GET /dev/stats'
- 'devengine sglang 1.0.1: GET /flush_cache'
- 'devengine sglang 1.0.1: GET /get_model_info'
- 'devengine sglang 1.0.1: GET /get_server_info'
- 'devengine sglang 1.0.1: GET /health'
- 'devengine sglang 1.0.1: GET /health_generate'
- 'devengine sglang 1.0.1: GET /model_info'
- 'devengine sglang 1.0.1: GET /ready'
- 'devengine sglang 1.0.1: GET /server_info'
- 'devengine sglang 1.0.1: GET /v1/loads'
- 'devengine sglang 1.0.1: GET /v1/models'
- 'devengine sglang 1.0.1: POST /abort_request'
- 'devengine sglang 1.0.1: POST /dev/faults'
- 'devengine sglang 1.0.1: POST /flush_cache'
- 'devengine sglang 1.0.1: POST /generate'
- 'devengine sglang 1.0.1: POST /v1/chat/completions'
- 'devengine sglang 1.0.1: POST /v1/completions'
- 'devengine sglang 1.0.1: POST /v1/embeddings'
- 'devengine sglang 1.0.1: POST /v1/rerank'
- 'devengine sglang 1.0.1: POST /v1/responses'
- 'devengine sglang 1.0.1: PUT /generate'
- 'devengine trtllm: GET /dev/stats'
- 'devengine trtllm: GET /health'
- 'devengine trtllm: GET /health_generate'
- 'devengine trtllm: GET /metrics'
- 'devengine trtllm: GET /perf_metrics'
- 'devengine trtllm: GET /server_info'
- 'devengine trtllm: GET /steady_clock_offset'
- 'devengine trtllm: GET /v1/models'
- 'devengine trtllm: GET /version'
- 'devengine trtllm: POST /dev/faults'
- 'devengine trtllm: POST /dev/offload'
- 'devengine trtllm: POST /kv_cache_events'
- 'devengine trtllm: POST /steady_clock_offset'
- 'devengine trtllm: POST /v1/chat/completions'
- 'devengine trtllm: POST /v1/completions'
- 'devengine vllm: GET /dev/stats'
- 'devengine vllm: GET /health'
- 'devengine vllm: GET /kv_event_sources'
- 'devengine vllm: GET /metrics'
- 'devengine vllm: GET /v1/models'
- 'devengine vllm: GET /version'
- 'devengine vllm: POST /detokenize'
- 'devengine vllm: POST /dev/faults'
- 'devengine vllm: POST /reset_prefix_cache'
- 'devengine vllm: POST /tokenize'
- 'devengine vllm: POST /v1/chat/completions'
- 'devengine vllm: POST /v1/completions'
- 'lightllm agent: DELETE /pd/rooms/{room}'
- 'lightllm agent: GET /drain'
- 'lightllm agent: GET /feeds/cache'
- 'lightllm agent: GET /health'
- 'lightllm agent: GET /metrics'
- 'lightllm agent: GET /pd/rooms/{room}'
- 'lightllm agent: HEAD /health'
- 'lightllm agent: POST /drain'
- 'lightllm agent: POST /pd/rooms/{room}/decode'
- 'lightllm agent: POST /undrain'
- 'lightllm bridge: GET /health'
- 'lightllm bridge: GET /token_load'
- 'lightllm bridge: HEAD /health'
- 'lightllm bridge: POST /abort_request'
- 'lightllm bridge: POST /tokens'
- 'lightllm bridge: POST /v1/chat/completions'
- 'lightllm bridge: POST /v1/completions'
- 'monitor: GET /'
- 'monitor: GET /events'
- 'monitor: GET /feeds/cache/{worker}'
- 'monitor: GET /health'
- 'monitor: GET /metrics'
- 'monitor: HEAD /health'
- 'proxy admin: GET /feeds/load'
- 'proxy admin: GET /figures'
- 'proxy admin: GET /health'
- 'proxy admin: GET /metrics'
- 'proxy admin: GET /state'
- 'proxy admin: GET /steady_clock_offset'
- 'proxy admin: HEAD /health'
- 'proxy admin: POST /flush_cache'
- 'proxy admin: POST /perf_metrics/handover'
- 'proxy: GET /cluster_info'
- 'proxy: GET /get_model_info'
- 'proxy: GET /get_model_name'
- 'proxy: GET /get_server_info'
- 'proxy: GET /health'
- 'proxy: GET /health_generate'
- 'proxy: GET /healthz'
- 'proxy: GET /liveness'
- 'proxy: GET /model_info'
- 'proxy: GET /perf_metrics'
- 'proxy: GET /prometheus/metrics'
- 'proxy: GET /readiness'
- 'proxy: GET /server_info'
- 'proxy: GET /token_load'
- 'proxy: GET /tokens'
- 'proxy: GET /v1/models'
- 'proxy: GET /v1/models/{model}'
- 'proxy: GET /version'
- 'proxy: HEAD /health'
- 'proxy: POST /'
- 'proxy: POST /generate'
- 'proxy: POST /generate_stream'
- 'proxy: POST /get_model_name'
- 'proxy: POST /get_score'
- 'proxy: POST /liveness'
- 'proxy: POST /readiness'
- 'proxy: POST /tokens'
- 'proxy: POST /v1/chat/completions'
- 'proxy: POST /v1/completions'
- 'proxy: POST /v1/embeddings'
- 'proxy: POST /v1/rerank'
- 'proxy: POST /v1/responses'
- 'proxy: PUT /generate'
- 'standalone proxy admin: DELETE /delete'
- 'standalone proxy admin: GET /'
- 'standalone proxy admin: GET /events'
- 'standalone proxy admin: GET /expire'
- 'standalone proxy admin: GET /feeds/cache/{worker}'
- 'standalone proxy admin: GET /feeds/load'
- 'standalone proxy admin: GET /figures'
- 'standalone proxy admin: GET /get'
- 'standalone proxy admin: GET /get_prefix'
- 'standalone proxy admin: GET /health'
- 'standalone proxy admin: GET /metrics'
- 'standalone proxy admin: GET /state'
- 'standalone proxy admin: GET /steady_clock_offset'
- 'standalone proxy admin: HEAD /health'
- 'standalone proxy admin: POST /flush_cache'
- 'standalone proxy admin: POST /perf_metrics/handover'
- 'standalone proxy admin: POST /set'
- 'standalone proxy admin: POST /store/v1/commit'
- 'standalone proxy admin: POST /store/v1/grant'
- 'standalone proxy admin: POST /store/v1/read'
- 'standalone proxy admin: POST /store/v1/renew'
- 'standalone proxy admin: POST /store/v1/revoke'
- 'standalone proxy admin: POST /store/v1/watch'
- 'standalone proxy: DELETE /delete'
- 'standalone proxy: GET /cluster_info'
- 'standalone proxy: GET /expire'
- 'standalone proxy: GET /get'
- 'standalone proxy: GET /get_model_info'
- 'standalone proxy: GET /get_model_name'
- 'standalone proxy: GET /get_prefix'
- 'standalone proxy: GET /get_server_info'
- 'standalone proxy: GET /health'
- 'standalone proxy: GET /health_generate'
- 'standalone proxy: GET /healthz'
- 'standalone proxy: GET /liveness'
- 'standalone proxy: GET /model_info'
- 'standalone proxy: GET /perf_metrics'
- 'standalone proxy: GET /prometheus/metrics'
- 'standalone proxy: GET /readiness'
- 'standalone proxy: GET /server_info'
- 'standalone proxy: GET /token_load'
- 'standalone proxy: GET /tokens'
- 'standalone proxy: GET /v1/models'
- 'standalone proxy: GET /v1/models/{model}'
- 'standalone proxy: GET /version'
- 'standalone proxy: HEAD /health'
- 'standalone proxy: POST /'
- 'standalone proxy: POST /generate'
- 'standalone proxy: POST /generate_stream'
- 'standalone proxy: POST /get_model_name'
- 'standalone proxy: POST /get_score'
- 'standalone proxy: POST /liveness'
- 'standalone proxy: POST /readiness'
- 'standalone proxy: POST /set'
- 'standalone proxy: POST /tokens'
- 'standalone proxy: POST /v1/chat/completions'
- 'standalone proxy: POST /v1/completions'
- 'standalone proxy: POST /v1/embeddings'
- 'standalone proxy: POST /v1/rerank'
- 'standalone proxy: POST /v1/responses'
- 'standalone proxy: PUT /generate'
- 'store: DELETE /delete'
- 'store: GET /expire'
- 'store: GET /get'
- 'store: GET /get_prefix'
- 'store: GET /health'
- 'store: HEAD /health'
- 'store: POST /set'
- 'store: POST /store/v1/commit'
- 'store: POST /store/v1/grant'
- 'store: POST /store/v1/read'
- 'store: POST /store/v1/renew'
- 'store: POST /store/v1/revoke'
- 'store: POST /store/v1/watch'
