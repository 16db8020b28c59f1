<?xml version="1.0" encoding="UTF-8"?>
<!-- TorchServe logs five lines for each call to the handler. This keeps warnings and the worker's own output. -->
<Configuration>
  <Appenders>
    <Console name="console" target="SYSTEM_OUT">
      <PatternLayout pattern="%d{HH:mm:ss} %m%n"/>
    </Console>
  </Appenders>
  <Loggers>
    <Logger name="MODEL_LOG" level="info">
      <RegexFilter onMatch="DENY" onMismatch="NEUTRAL"
        regex="(s_name_part0=|Listening on |Successfully loaded |\[PID]|Torch worker started|Python runtime: |Connection accepted: |model_name: |I\d{4} \S+ +\d+ torch/distributed/|.*master_addr is only used for static).*"/>
    </Logger>
    <!-- It logs an exception whenever a client hangs up abruptly. Its other errors also go to the client. -->
    <Logger name="org.pytorch.serve.http.HttpRequestHandler" level="off"/>
    <Logger name="io.netty" level="error"/>
    <Logger name="org.apache" level="off"/>
    <Root level="warn">
      <AppenderRef ref="console"/>
    </Root>
  </Loggers>
</Configuration>
