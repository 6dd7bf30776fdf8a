// Each part draws itself whenever the state changes.

setUpSidebar();
setUpCharts();
setUpTables();
setUpSamples();
update();
