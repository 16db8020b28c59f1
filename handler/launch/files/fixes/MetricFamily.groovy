package org.pytorch.serve

import groovy.transform.CompileStatic
import io.prometheus.client.Collector
import java.util.concurrent.ConcurrentHashMap
import org.pytorch.serve.metrics.IMetric
import org.pytorch.serve.metrics.MetricBuilder
import org.pytorch.serve.wlm.Model

/** One of our metrics. TorchServe's have no HELP text of their own, and keep a gauge's last value for ever. */
@CompileStatic
class MetricFamily extends IMetric {
    private static final Map<String, MetricFamily> FAMILIES = new ConcurrentHashMap<>()

    // A thread reads one worker's output, and ends with it. A gauge is the sum over those that are alive.
    private final Map<Thread, Map<List<String>, Double>> gauges = new HashMap<>()
    private final Map<List<String>, Double> counters = new LinkedHashMap<>()

    private MetricFamily(MetricBuilder.MetricType type, String name, String help, List<String> labelNames) {
        super(type, name, help, labelNames)
    }

    /** The worker sends the HELP text in place of a unit. */
    static synchronized IMetric build(MetricBuilder.MetricMode mode, MetricBuilder.MetricType type, String name,
                                      String unit, List<String> labelNames) {
        if (mode != MetricBuilder.MetricMode.PROMETHEUS || !name.startsWith('radixserve_')) {
            return MetricBuilder.build(mode, type, name, unit, labelNames)
        }
        if (!FAMILIES.containsKey(name)) {
            MetricFamily family = new MetricFamily(type, name, unit, labelNames)
            FAMILIES.put(name, family)
            new Collector() {
                List<Collector.MetricFamilySamples> collect() { [family.samples()] }
            }.register()
        }
        FAMILIES.get(name)
    }

    /** Adds to a counter that the model's worker has made. Its first labels are the name and the version. */
    static void count(String name, Model model, int amount) {
        FAMILIES.get(name)?.addTo([model.modelName, model.version], amount)
    }

    @Override
    synchronized void addOrUpdate(List<String> labels, double value) {
        if (type == MetricBuilder.MetricType.GAUGE) {
            gauges.putIfAbsent(Thread.currentThread(), new HashMap<List<String>, Double>())
            gauges.get(Thread.currentThread()).put(labels, value)
        } else {
            counters.put(labels, counters.getOrDefault(labels, 0d) + value)
        }
    }

    @Override
    void addOrUpdate(List<String> labels, String requestIds, double value) {
        addOrUpdate(labels, value)
    }

    synchronized void addTo(List<String> firstLabels, int amount) {
        for (Map.Entry<List<String>, Double> series : counters.entrySet()) {
            if (series.key.subList(0, firstLabels.size()) == firstLabels) {
                series.setValue(series.value + amount)
            }
        }
    }

    synchronized Collector.MetricFamilySamples samples() {
        Map<List<String>, Double> values = new LinkedHashMap<>(counters)
        gauges.keySet().removeIf { Thread reader -> !reader.isAlive() }
        for (Map<List<String>, Double> ofWorker : gauges.values()) {
            for (Map.Entry<List<String>, Double> series : ofWorker.entrySet()) {
                values.put(series.key, values.getOrDefault(series.key, 0d) + series.value)
            }
        }
        List<Collector.MetricFamilySamples.Sample> samples = []
        for (Map.Entry<List<String>, Double> series : values.entrySet()) {
            samples.add(new Collector.MetricFamilySamples.Sample(name, dimensionNames, series.key, series.value))
        }
        new Collector.MetricFamilySamples(name, Collector.Type.valueOf(type.name()), unit, samples)
    }
}
