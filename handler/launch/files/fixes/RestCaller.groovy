package org.pytorch.serve

import groovy.transform.CompileStatic
import io.netty.buffer.Unpooled
import io.netty.channel.Channel
import io.netty.channel.ChannelFuture
import io.netty.channel.ChannelHandlerContext
import java.lang.reflect.Field
import java.util.concurrent.TimeUnit
import org.pytorch.serve.job.Job
import org.pytorch.serve.job.RestJob
import org.pytorch.serve.util.messages.Predictions
import org.pytorch.serve.util.messages.RequestInput

/** TorchServe's RestJob buffers without limit, and puts a second status line into a stream that fails. */
@CompileStatic
class RestCaller extends Caller {
    private static final Field CONTEXT = privateField(RestJob, 'ctx')
    private static final long BACKLOG_BYTES = 1 << 20

    private final Channel channel  // null in a workflow
    private String endingIfCut  // an error in the reply's own protocol, which comes with its first piece

    RestCaller(Job job) {
        super(job, 'rest')
        channel = ((ChannelHandlerContext) CONTEXT.get(job))?.channel()
    }

    @Override
    protected boolean isGone() { channel != null && !channel.isOpen() }

    @Override
    protected boolean isBlocked() { channel != null && channel.bytesBeforeWritable() > BACKLOG_BYTES }

    @Override
    protected void hangUp() {
        channel.close()
    }

    @Override
    protected void send(Predictions piece, boolean hasMore) {
        endingIfCut = piece.headers.remove('radixserve-ending-if-cut') ?: endingIfCut
        super.send(piece, hasMore)
        if (!hasMore && channel != null && !channel.isWritable()) {
            ChannelFuture sent = channel.writeAndFlush(Unpooled.EMPTY_BUFFER)
            Runnable check = { if (!sent.isDone()) dropStuck() }
            channel.eventLoop().schedule(check, STUCK_SECONDS, TimeUnit.SECONDS)
        }
    }

    @Override
    protected void fail(int status, String message) {
        if (endingIfCut == null) {
            super.fail(status, message)
        } else {
            job.response(endingIfCut.getBytes('UTF-8'), null, 200, null, [(RequestInput.TS_STREAM_NEXT): 'false'])
        }
    }
}
