package org.pytorch.serve

import groovy.transform.CompileStatic
import io.netty.channel.EventLoopGroup
import org.pytorch.serve.util.ConfigManager
import org.pytorch.serve.util.messages.EnvironmentUtils
import org.pytorch.serve.wlm.BatchAggregator
import org.pytorch.serve.wlm.Model
import org.pytorch.serve.wlm.WorkerState
import org.pytorch.serve.wlm.WorkerStateListener
import org.pytorch.serve.wlm.WorkerThread

/** The thread that drives one worker process. Only a radixserve model gets our batching. */
@CompileStatic
class Worker extends WorkerThread {
    Worker(ConfigManager config, EventLoopGroup loops, int port, int gpu, Model model, BatchAggregator stock,
           WorkerStateListener listener) {
        super(config, loops, port, gpu, model, isOurs(model) ? new Batching(model) : stock, listener)
    }

    private static boolean isOurs(Model model) {
        model.continuousBatching && mentionsUs(model.modelDir, model.modelArchive.manifest.model.handler ?: '')
    }

    private static boolean mentionsUs(File modelDir, String handler) {
        File file = new File(modelDir, handler.takeWhile { it != (':' as char) })
        (file.isFile() ? file.text : handler).contains('radixserve')
    }

    /** Tells the handler that it may speak as Batching expects, unless it won't get Batching. */
    static String[] getEnvString(String home, String modelDir, String handler) {
        String[] stock = EnvironmentUtils.getEnvString(home, modelDir, handler)
        mentionsUs(new File(modelDir), handler ?: '') ? (stock.toList() + 'RADIXSERVE_FRONT_END_FIXES=1') as String[] : stock
    }

    @Override
    protected void connect() {
        replies.clear()  // a worker that died as it replied has left one
        super.connect()
    }

    @Override
    void retry() {
        if (state != WorkerState.WORKER_SCALED_DOWN && aggregator instanceof Batching) {
            Batching.LOG.warn('The worker has stopped, and TorchServe will start another')
            MetricFamily.count('radixserve_worker_restarts_total', model, 1)
        }
        super.retry()
    }
}
