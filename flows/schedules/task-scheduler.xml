<!-- Retrain at three every night on Windows. Install it with your user and password, so that it runs while you are logged off:
       schtasks /Create /TN manyfit-retrain /XML task-scheduler.xml /RU %USERNAME% /RP *
     An alarm shows as the task's Last Run Result 0x3, and its reason is in retrain.log. -->
<Task version="1.2" xmlns="http://schemas.microsoft.com/windows/2004/02/mit/task">
  <Triggers>
    <CalendarTrigger>
      <StartBoundary>2026-01-01T03:00:00</StartBoundary>
      <ScheduleByDay><DaysInterval>1</DaysInterval></ScheduleByDay>
    </CalendarTrigger>
  </Triggers>
  <Settings>
    <MultipleInstancesPolicy>IgnoreNew</MultipleInstancesPolicy>
    <DisallowStartIfOnBatteries>false</DisallowStartIfOnBatteries>
    <StopIfGoingOnBatteries>false</StopIfGoingOnBatteries>
    <StartWhenAvailable>true</StartWhenAvailable>
    <!-- Or one run that hangs would stop all later ones. -->
    <ExecutionTimeLimit>PT6H</ExecutionTimeLimit>
  </Settings>
  <Actions>
    <Exec>
      <Command>cmd.exe</Command>
      <Arguments>/c .venv\Scripts\manyfit retrain flows/shops.toml --quiet --strict --json &gt;&gt; retrain.jsonl 2&gt;&gt; retrain.log</Arguments>
      <WorkingDirectory>C:\manyfit</WorkingDirectory>
    </Exec>
  </Actions>
</Task>
