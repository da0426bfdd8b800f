groups:
  - name: moepad
    rules:
      - alert: MoEServerNotProtected
        expr: |
          vllm:moepad_dirty_padding_layers > 0
          or vllm:moepad_guard_verdict{verdict="broken"}
          or vllm:moepad_guard_verdict{proof="broken"}
          or vllm:moepad_workers_answered < vllm:moepad_workers
          or (vllm:num_requests_running unless on (instance, model_name) vllm:moepad_workers)
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.model_name }} on {{ $labels.instance }} may serve wrong output"
          description: Run `moepad status --url` on it, and search its log for `moepad:`.
      - alert: MoEServerNotJudged
        expr: vllm:moepad_guard_verdict{verdict=~"unknown|off|not-run"} or vllm:moepad_dummy_weights == 1
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.model_name }} has dummy weights, or the guard has not vouched for it"
          description: Search the log of {{ $labels.instance }} for `moepad:`, and run `moepad prove`.
