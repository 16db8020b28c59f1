<?xml version="1.0" encoding="UTF-8"?>
<!-- TorchServe logs five lines for each call to the handler. This keeps warnings and the worker's own output.
     It also installs the fixes in the folder beside it: see docs/torchserve.md. -->
<Configuration>
  <Appenders>
    <Console name="console" target="SYSTEM_OUT">
      <!-- A worker's threads are named after its model, and its warnings and errors start with their level. -->
      <PatternLayout pattern="%d{yyyy-MM-dd'T'HH:mm:ss.SSSXXX} %replace{%p [%replace{%t}{^W-\d+-|-std(out|err)$}{}] %m}{^\w+ (\S+) (WARN|ERROR): }{$2 $1 }%n"/>
    </Console>
    <!-- The one place where a configuration can run code before TorchServe's classes are loaded. This Groovy
         can't read a newer Java's class files, so the script names no class and has the compiler use reflection. -->
    <ScriptAppenderSelector name="fixes">
      <Script name="fixes" language="groovy">
        def loader = configuration.class.classLoader
        def options = loader.loadClass('org.codehaus.groovy.control.CompilerConfiguration').newInstance()
        options.optimizationOptions.asmResolving = false
        def shell = loader.loadClass('groovy.lang.GroovyShell').newInstance(loader, options)
        shell.options = options
        shell.folder = configuration.configurationSource.file.toPath().toRealPath().resolveSibling('fixes').toFile()
        shell.evaluate(shell.folder.toPath().resolve('install.groovy').toFile())
        'nowhere'
      </Script>
      <AppenderSet><Null name="nowhere"/></AppenderSet>
    </ScriptAppenderSelector>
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
